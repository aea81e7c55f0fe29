"""How well changes in the inputs of a served model are found and named."""
