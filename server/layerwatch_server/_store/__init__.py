"""All SQL. Records live behind `RecordStore`, and everything else behind `ControlStore`."""
