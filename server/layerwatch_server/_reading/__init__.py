"""Reading turns stored parts and rows into what the API answers, whatever the store."""
