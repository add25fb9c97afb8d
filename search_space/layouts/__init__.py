"""How a kernel wants its constants packed. The space, the packer and the generated code all read these types."""
