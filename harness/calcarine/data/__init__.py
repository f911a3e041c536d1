"""Stimuli and recordings: what a dataset plugin returns."""
