"""Work on stored data that no request waits for: compaction, retention, deletion and backup."""
