"""Tables and a static site, made from a results folder alone. Nothing here imports torch."""
