"""Calcarine's models on Brain-Score's benchmarks, and what both directions need of brainscore-vision."""
