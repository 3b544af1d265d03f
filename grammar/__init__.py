"""The Lark grammar of the .em language."""
