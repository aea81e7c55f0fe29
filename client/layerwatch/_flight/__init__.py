"""The flight recorder, which sees every step, and what can be done about a bad one."""
