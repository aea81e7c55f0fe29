"""The `layerwatch` command: its subcommands, their output, and the demo."""
