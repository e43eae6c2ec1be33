"""The time to check correct kernel files with the defaults, beside the last release, which tries far fewer cases."""

from commands import beside_release, released_tree, show

FILES = ("plain_kernel.py", "ring_kernel.py", "tiled_kernel.py")


def main() -> None:
    with released_tree() as release:
        rows = [beside_release(release, "precision", f"examples/{name}") for name in FILES]
    show(sorted(rows, key=lambda row: row["ratio"]))


if __name__ == "__main__":
    main()
