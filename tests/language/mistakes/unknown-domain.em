param a : postive
