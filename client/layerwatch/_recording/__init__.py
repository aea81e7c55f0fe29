"""One writer for each site, one buffer for them all, and from that the batches to send."""
