from pydantic import BaseModel


class Item(BaseModel):
    id: int
    name: str


class Listing(BaseModel):
    items: list[Item]
