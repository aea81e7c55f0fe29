"""Recording turns the tensors that capture hands over into parts for the transport."""
