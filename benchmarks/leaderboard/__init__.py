"""The published leaderboard: its suite, its result files and the tables that the docs show."""
