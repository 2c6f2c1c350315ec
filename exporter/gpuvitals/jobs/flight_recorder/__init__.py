"""Judges a hang from the dumps of torch's Flight Recorder, for a job that was not watched."""
