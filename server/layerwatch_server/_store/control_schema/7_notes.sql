-- What users have written about a run.
ALTER TABLE runs ADD COLUMN note TEXT NOT NULL DEFAULT '';
