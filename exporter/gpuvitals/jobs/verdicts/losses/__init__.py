"""Accounts for lost time: each step as it was, less the step as it could have been.

Each exporter turns its own ranks' pages into step costs (`costs`). The gatherer splits every step's
delay among causes and ranks (`delay`), adds steps up into slices of about a second (`slices`), and
reads from those what is being lost now (`recent`, `slowdown`) and has been so far (`ledger`).
"""
