# The names of the outputs that ship for a derivation: the one that it stands for, and those that Nix would install.
drv:
let
  own = drv.outputName or "out";
  # nixpkgs sets this on an output that was asked for by name, such as `curl.dev`.
  toInstall = if drv.outputSpecified or false then [ ] else drv.meta.outputsToInstall or [ ];
in
[ own ] ++ builtins.filter (name: name != own && builtins.elem name (drv.outputs or [ ])) toInstall
