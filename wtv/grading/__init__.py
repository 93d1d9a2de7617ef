"""Answers, rules, judges and the API client."""
