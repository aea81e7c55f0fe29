"""The layerwatch server. Its public surface is its command line, its routes and the wire."""
