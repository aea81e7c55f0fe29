"""Which step, phase and loss scale a pass belongs to. One `StepTracker` holds that state."""
