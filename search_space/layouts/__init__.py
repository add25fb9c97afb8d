"""Layouts say how a kernel wants its constants packed. The space, the packer and the generated code all read them."""
