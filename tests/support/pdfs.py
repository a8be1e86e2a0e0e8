import io

from pypdf import PdfWriter


def pdf_bytes(pages=1, **encryption):
    writer, buffer = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(595, 842)
    if encryption:
        writer.encrypt(algorithm="AES-256", **encryption)
    writer.write(buffer)
    return buffer.getvalue()


def save_pdf(path, pages=1, **encryption):
    path.write_bytes(pdf_bytes(pages, **encryption))
    return path
