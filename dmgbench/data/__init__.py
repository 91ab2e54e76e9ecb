"""Readers for xBD, other imagery and labels, and synthetic data generation."""
