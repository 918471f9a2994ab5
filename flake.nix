{
  description = "From source folders to a running distributed training job, with one file and one command";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs = { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      manifest = lib.importTOML ./Cargo.toml;
      systems = [ "x86_64-linux" "aarch64-linux" "aarch64-darwin" ];
      forEachSystem = make: lib.genAttrs systems (system: make nixpkgs.legacyPackages.${system});
    in
    {
      packages = forEachSystem (pkgs: {
        default = pkgs.rustPlatform.buildRustPackage {
          pname = "podwright";
          inherit (manifest.workspace.package) version;
          src = self;
          cargoLock.lockFile = ./Cargo.lock;
          cargoBuildFlags = [ "--package" "podwright" ];
          # The tests link static programs and expect a usual file system, which Nix's sandbox lacks.
          doCheck = false;
          meta = {
            inherit (manifest.package) description;
            license = lib.licenses.asl20;
            mainProgram = "podwright";
          };
        };
      });

      devShells = forEachSystem (pkgs: {
        default = pkgs.mkShell { packages = with pkgs; [ cargo clippy rustc rustfmt ]; };
      });
    };
}
