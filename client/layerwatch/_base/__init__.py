"""Small tools that every other package may use. None of them needs torch."""
