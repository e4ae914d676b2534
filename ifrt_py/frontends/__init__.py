"""Each front end makes and saves one kind of program. None is imported until it is used."""
