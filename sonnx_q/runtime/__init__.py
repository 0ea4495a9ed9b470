"""Plans on arrays: weights, feeds, the profile and the observer."""
