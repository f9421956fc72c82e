"""The text, charts and output files that present the findings of a study."""
