"""Error-correcting code constructions, distance bounds and the search behind `max_distance`."""
