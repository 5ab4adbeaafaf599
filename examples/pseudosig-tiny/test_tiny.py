from pseudosig_cli.backbone.check import check_backbone


def test_tiny_passes_conformance_checks():
    check_backbone("tiny", features=32)
