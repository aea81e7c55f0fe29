"""What the client and the server share. Private: the contract is the wire, in proto/README.md."""
