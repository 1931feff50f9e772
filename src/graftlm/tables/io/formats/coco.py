"""JSON that keeps its rows in lists which refer to one another by id, as COCO's images and annotations do."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from graftlm.core.errors import DataError
from graftlm.tables.table import Table, TableRow

Rows = list[TableRow]
_OF_THE_FILE = ("id", "width", "height", "license", "date_captured", "flickr_url", "coco_url", "url")


def is_coco(lists: Mapping[str, Rows]) -> bool:
    return "images" in lists and "id" in lists["images"][0] and "image_id" in lists.get("annotations", [{}])[0]


def coco_rows(lists: Mapping[str, Rows], table: Table) -> Rows:
    """Returns a row for each image. Each field of its annotations is a list, so captions are its references."""
    for key in ("images", "annotations"):
        if odd := next((place for place, item in enumerate(lists[key], 1) if not isinstance(item, dict)), None):
            raise DataError(f"{table.name}: item {odd} of {key!r} is no object.", "Mend or remove it.")
    categories = {
        str(item.get("id")): item.get("name") for item in lists.get("categories", ()) if isinstance(item, dict)
    }
    found = {str(image.get("id")): defaultdict[str, list[Any]](list) for image in lists["images"]}
    for place, annotation in enumerate(lists["annotations"], 1):
        if (fields := found.get(str(annotation.get("image_id")))) is None:
            fault = f"annotation {place} is of the image {annotation.get('image_id')!r}, which 'images' does not list."
            raise DataError(f"{table.name}: {fault}", "Add the image, or remove the annotation.")
        for key, value in annotation.items():
            if key == "category_id" and str(value) in categories:
                fields["category"].append(categories[str(value)])
            elif key not in ("id", "image_id"):
                fields[key].append(value)
    has_files = "file_name" in lists["images"][0]
    aside = [key for key in _OF_THE_FILE if has_files or not key.endswith("url")]
    table.set_aside |= dict.fromkeys(aside, "it describes the file, not what the picture shows")
    table.notes.append(f"{table.name}: read {len(found)} images with their {len(lists['annotations'])} annotations.")
    return [
        image
        | {f"annotations.{key}" if key in image else key: cells for key, cells in found[str(image.get("id"))].items()}
        for image in lists["images"]
    ]


def set_coco_cell(lists: Mapping[str, Rows], by_image: dict[str, Rows], index: int, column: str, cell: Any) -> None:
    """Sets a field of the image, or of its first annotation, which is added if need be. `by_image` starts empty."""
    image = lists["images"][index]
    annotations = lists["annotations"]
    if column in image or (key := column.removeprefix("annotations.")) not in annotations[0]:
        image[column] = cell
        return
    for annotation in () if by_image else annotations:
        by_image.setdefault(str(annotation.get("image_id")), []).append(annotation)
    if not (own := by_image.setdefault(str(image.get("id")), [])):
        ids = [each["id"] for each in annotations if type(each.get("id")) is int]
        own.append(({"id": max(ids) + 1} if ids else {}) | {"image_id": image.get("id")})
        annotations += own
    own[0][key] = cell
