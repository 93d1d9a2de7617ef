"""The text matcher, which finds copies and rewordings of problems. Start at matcher.py."""
