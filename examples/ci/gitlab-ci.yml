# Add to .gitlab-ci.yml, and set the variable MODINSPECT_REPOSITORY to modinspect's git address.
modinspect:
  stage: test
  image: python:3.12
  script:
    - python -m pip install . "git+$MODINSPECT_REPOSITORY"
    - modinspect lint --format junit -o modinspect.xml
  artifacts:
    when: always
    reports:
      junit: modinspect.xml
