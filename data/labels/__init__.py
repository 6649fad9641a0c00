"""Who was perturbed: the cells of all lanes with their labels, in any lab's columns, files and spellings."""
