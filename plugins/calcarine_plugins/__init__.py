"""The built-in plugins. They reach the harness through entry points, as any other plugin does."""
