"""Reading images and sound, in the forms in which people have them."""
