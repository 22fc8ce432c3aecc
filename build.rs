fn main() {
    println!("cargo::rerun-if-changed=cuda/shim/shim.cpp");
    // cc links libstdc++ dynamically, so our exceptions and strings share torch's runtime.
    cc::Build::new().cpp(true).std("c++17").file("cuda/shim/shim.cpp").compile("caulk_shim");
    // torch keeps pointers to our functions until the process ends.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
