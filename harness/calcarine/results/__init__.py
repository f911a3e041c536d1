"""The results folder and what is made from it. Nothing here imports torch."""
