"""The statistics that the harness owns: folds, layer choice and ceilings."""
