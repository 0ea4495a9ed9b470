"""A typed constructor for each native step. Plans and eager calls both go through these."""
