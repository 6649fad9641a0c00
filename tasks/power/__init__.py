"""The plan for a next screen, as a table and in words. The report and `crlflow power` share it."""
