from benchmarks.page.render import write_pages

if __name__ == "__main__":
    write_pages()
