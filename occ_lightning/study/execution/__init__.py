"""Training the runs of a study and scoring their held-out rows."""
