"""Builders of label files for the image `images/a b.jpg`, in each supported format.

Each takes `heads` in pixels, whether to write boxes of 8×10 pixels instead of points, and the image's `size_wh`.
"""

import csv
import io
import json

import h5py
import numpy as np
from scipy.io import savemat

from headcount.datasets.dataset import LabelledImages


def read_points(source, label=None):
    """Return the validated heads of each image of a dataset."""
    return [annotation.heads_xy for annotation in LabelledImages.open(source, label).load_annotations()]


def build_csv(heads, use_boxes, size_wh):
    if use_boxes:
        rows = [f"a b.jpg,{size_wh[0]},{size_wh[1]},{x - 4},{y - 5},{x + 4},{y + 5}\n" for x, y in heads]
        return "filename,width,height,xmin,ymin,xmax,ymax\n" + "".join(rows)
    return "image,x,y\na b.jpg,,\n" + "".join(f"a b.jpg,{x},{y}\n" for x, y in heads)


def build_makesense(heads, use_boxes, size_wh):
    geometries = [f"{x - 4},{y - 5},8,10" if use_boxes else f"{x},{y}" for x, y in heads] or [","]
    return "".join(f"head,{geometry},a b.jpg,{size_wh[0]},{size_wh[1]}\n" for geometry in geometries)


def build_cvat(heads, use_boxes, size_wh):
    shapes = "".join(f'<box label="head" xtl="{x - 4}" ytl="{y - 5}" xbr="{x + 4}" ybr="{y + 5}"/>' for x, y in heads)
    if len(heads) and not use_boxes:
        shapes = f'<points label="head" points="{";".join(f"{x},{y}" for x, y in heads)}"/>'
    return (
        f'<annotations><image name="a b.jpg" width="{size_wh[0]}" height="{size_wh[1]}">{shapes}</image></annotations>'
    )


def build_label_studio(heads, use_boxes, size_wh):
    kind, (scale_x, scale_y) = "rectanglelabels" if use_boxes else "keypointlabels", np.divide(100, size_wh)
    # The boxes are rotated by 90°, about what is then their top-right corner.
    values = [
        {"x": (x + 5 * use_boxes) * scale_x, "y": (y - 4 * use_boxes) * scale_y, kind: ["head"]} for x, y in heads
    ]
    rotated_box = {"width": 8 * scale_x, "height": 10 * scale_y, "rotation": 90}
    result = [
        {"type": kind, "original_width": size_wh[0], "original_height": size_wh[1], "value": rotated_box | value}
        for value in values
    ]
    tasks = [{"data": {"image": "/data/upload/3/0a1b2c3d-a_b.jpg"}, "annotations": [{"result": result}]}]
    return json.dumps(
        [*tasks, {"data": {"image": "other.jpg"}, "annotations": [{"was_cancelled": True, "result": []}]}]
    )


def build_labelme(heads, use_boxes, size_wh):
    geometries = [[[x + 4, y + 5], [x - 4, y - 5]] if use_boxes else [[x, y]] for x, y in heads]
    shapes = [
        {"label": "head", "shape_type": "rectangle" if use_boxes else "point", "points": points}
        for points in geometries
    ]
    return json.dumps(
        {"shapes": shapes, "imagePath": "..\\images\\a b.jpg", "imageWidth": size_wh[0], "imageHeight": size_wh[1]}
    )


def build_coco(heads, use_boxes, size_wh):
    geometries = [{"bbox": [x - 4, y - 5, 8, 10]} if use_boxes else {"keypoints": [x, y, 2]} for x, y in heads]
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": "a b.jpg", "width": size_wh[0], "height": size_wh[1]}],
            "annotations": [{"image_id": 7, "category_id": 1, **geometry} for geometry in geometries],
            "categories": [{"id": 0, "name": "unused"}, {"id": 1, "name": "head"}],
        }
    )


def build_createml(heads, use_boxes, size_wh):
    boxes = [{"label": "head", "coordinates": {"x": x, "y": y, "width": 8, "height": 10}} for x, y in heads]
    return json.dumps([{"image": "a b.jpg", "annotations": boxes}])


def build_voc(heads, use_boxes, size_wh):
    objects = "".join(
        f"<object><name>head</name><bndbox><xmin>{x - 4}</xmin><ymin>{y - 5}</ymin>"
        f"<xmax>{x + 4}</xmax><ymax>{y + 5}</ymax></bndbox></object>"
        for x, y in heads
    )
    size = f"<size><width>{size_wh[0]}</width><height>{size_wh[1]}</height></size>"
    return f"<annotation><filename>a b.jpg</filename>{size}{objects}</annotation>"


def build_yolo(heads, use_boxes, size_wh):
    """Write a pose with one keypoint, which is off its box's center, unless `use_boxes` is true."""
    rows = [(x, y, 8, 10) if use_boxes else (x + 1, y + 2, 8, 10, x, y) for x, y in heads]
    lines = [" ".join(map(str, np.divide(row, np.resize(size_wh, len(row))))) for row in rows]
    return "".join(f"0 {line}{'' if use_boxes else ' 2'}\n" for line in lines)


def build_via_shapes(heads, use_boxes):
    if use_boxes:
        return [{"name": "rect", "x": x - 4, "y": y - 5, "width": 8, "height": 10} for x, y in heads]
    return [{"name": "point", "cx": x, "cy": y} for x, y in heads]


def build_via(heads, use_boxes, size_wh):
    """Write a project file with boxes, and an export with points."""
    regions = [
        {"shape_attributes": shape, "region_attributes": {"class": "head", "note": str(index)}}
        for index, shape in enumerate(build_via_shapes(heads, use_boxes))
    ]
    records = {"a b.jpg1": {"filename": "a b.jpg", "size": 1, "regions": regions}}
    return json.dumps({"_via_settings": {}, "_via_img_metadata": records} if use_boxes else records)


def build_via_csv(heads, use_boxes, size_wh):
    stream = io.StringIO()
    stream.write("filename,file_size,region_shape_attributes,region_attributes\n")
    shapes = build_via_shapes(heads, use_boxes) or [{}]
    csv.writer(stream).writerows(["a b.jpg", 1, json.dumps(shape), "{}"] for shape in shapes)
    return stream.getvalue()


def build_point_text(heads, use_boxes, size_wh):
    return "".join(f"{x} {y}\n" for x, y in heads)


def build_point_csv(heads, use_boxes, size_wh):
    return "x,y\n" + "".join(f"{x},{y}\n" for x, y in heads)


def build_cclabeler(heads, use_boxes, size_wh):
    return json.dumps({"img_id": "1.jpg", "human_num": len(heads), "points": [{"x": x, "y": y} for x, y in heads]})


def build_npy(heads, use_boxes, size_wh):
    np.save(stream := io.BytesIO(), np.array(heads))
    return stream.getvalue()


def build_mat(heads, use_boxes, size_wh):
    savemat(stream := io.BytesIO(), {"loc": np.array(heads)})
    return stream.getvalue()


def build_mat_7_3(**variables):
    """Build a MATLAB 7.3 file. A dict is a struct, and a list of dicts is a cell array of structs."""

    def write_node(group, name, value):
        if isinstance(value, dict):
            node = group.create_group(name)
            for key, item in value.items():
                write_node(node, key, item)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            cells = group.file.require_group("#refs#")
            references = [[write_node(cells, str(len(cells)), item).ref] for item in value]
            node = group.create_dataset(name, data=references, dtype=h5py.ref_dtype)
        else:
            array = np.atleast_2d(np.asarray(value, float))
            node = group.create_dataset(name, data=array.T if array.size else array.shape)
            if not array.size:
                node.attrs["MATLAB_empty"] = 1
        return node

    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_node(file, name, value)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM" + stream.getvalue()[128:]


def build_mat_7_3_points(heads, use_boxes, size_wh):
    return build_mat_7_3(image_info=[{"location": heads}])


# The path of the label file and its builder, by format.
LABEL_FILES = {
    "csv": ("annotations/heads.csv", build_csv),
    "makesense": ("labels_project.csv", build_makesense),
    "cvat": ("annotations/a.xml", build_cvat),
    "label-studio": ("annotations/project.json", build_label_studio),
    "labelme": ("annotations/a.JSON", build_labelme),
    "coco": ("annotations/coco.json", build_coco),
    "createml": ("_annotations.createml.json", build_createml),
    "voc": ("Annotations/a b.xml", build_voc),
    "yolo": ("labels/a b.txt", build_yolo),
    "via": ("via_project.json", build_via),
    "via-csv": ("via_export.csv", build_via_csv),
    "point-text": ("images/a b.txt", build_point_text),
    "point-csv": ("gt/a b.csv", build_point_csv),
    "cclabeler": ("jsons/a b.json", build_cclabeler),
    "npy": ("images/a b.npy", build_npy),
    "mat": ("ground_truth/GT_a b.mat", build_mat),
    "mat-7.3": ("images/a b_ann.mat", build_mat_7_3_points),
}
