"""`layerwatch run`: watches a program that knows nothing of layerwatch.

The command replaces itself with the program, whose Python loads `startup/sitecustomize.py` first.
So do the Pythons that it starts. This package alone patches other libraries.
"""
