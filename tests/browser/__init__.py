"""This is a package so that its files can share a browser, which closes when they are done."""
