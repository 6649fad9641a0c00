"""What a next screen would find, from the noise and the effects of this one."""
