"""A bar chart as SVG. Each group is scaled to its own longest bar."""

LEFT, WIDTH, ROW = 220, 440, 20


def draw(groups: dict[str, dict[str, float]]) -> str:
    parts, y = [], 6
    for title, bars in groups.items():
        y += ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{title}</text>')
        for name, seconds in bars.items():
            y += ROW
            length = max(1, round(WIDTH * seconds / max(bars.values())))
            colour = "#1a7f64" if name.startswith("podwright") else "#8c959f"
            parts.append(f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{name}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 6}" y="{y}">{seconds:.2f} s</text>')
    size = f'width="{LEFT + WIDTH + 70}" height="{y + ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
