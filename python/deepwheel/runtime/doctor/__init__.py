"""ds_doctor: finds out whether an install works, by running it."""
