"""The fitting methods. None imports another."""
