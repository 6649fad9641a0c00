"""Who was perturbed, from any lab's columns, files and spellings."""
