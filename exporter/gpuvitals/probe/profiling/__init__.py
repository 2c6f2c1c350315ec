"""Samples stacks, so that a verdict can say where in the code the time goes."""
